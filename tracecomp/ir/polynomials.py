"""Integer polynomials over numbered atoms: the normal form in which symbolic sizes are compared."""

from collections.abc import Mapping

Monomial = tuple[int, ...]  # the numbers of the atoms that are multiplied, sorted
Polynomial = tuple[tuple[Monomial, int], ...]  # with coefficients, highest degree first


def _normal(terms: Mapping[Monomial, int]) -> Polynomial:
    ordered = sorted(terms.items(), key=lambda term: (-len(term[0]), term[0]))
    return tuple(term for term in ordered if term[1])


def constant(value: int) -> Polynomial:
    return (((), value),) if value else ()


def atom(number: int) -> Polynomial:
    return (((number,), 1),)


def add(left: Polynomial, right: Polynomial, factor: int = 1) -> Polynomial:
    terms = dict(left)
    for monomial, coefficient in right:
        terms[monomial] = terms.get(monomial, 0) + factor * coefficient
    return _normal(terms)


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    terms: dict[Monomial, int] = {}
    for first, a in left:
        for second, b in right:
            monomial = tuple(sorted(first + second))
            terms[monomial] = terms.get(monomial, 0) + a * b
    return _normal(terms)


def divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """(quotient, remainder), where the remainder has the terms that the divisor's first does not go into."""
    quotient: Polynomial = ()
    remainder: Polynomial = ()
    lead, scale = divisor[0]
    while dividend:
        monomial, coefficient = dividend[0]
        rest = list(monomial)
        for number in lead:
            if number in rest:
                rest.remove(number)
        if len(rest) + len(lead) == len(monomial) and coefficient % scale == 0:
            step = ((tuple(rest), coefficient // scale),)
            quotient, dividend = add(quotient, step), add(dividend, multiply(step, divisor), -1)
        else:
            remainder, dividend = add(remainder, dividend[:1]), dividend[1:]
    return quotient, remainder


def substitute(polynomial: Polynomial, replacements: Mapping[int, Polynomial]) -> Polynomial:
    result: Polynomial = ()
    for monomial, coefficient in polynomial:
        term = constant(coefficient)
        for number in monomial:
            term = multiply(term, replacements[number] if number in replacements else atom(number))
        result = add(result, term)
    return result


def atoms_in(polynomial: Polynomial) -> set[int]:
    return {number for monomial, _ in polynomial for number in monomial}


def lower_bound(polynomial: Polynomial, minima: Mapping[int, int | None]) -> int | None:
    """A value that the polynomial never goes below, if its terms show one."""
    shifts = {}
    for number in atoms_in(polynomial):
        least = minima[number]
        if least is None:
            return None
        shifts[number] = add(atom(number), constant(least))
    shifted = dict(substitute(polynomial, shifts))
    bound = shifted.pop((), 0)
    return bound if all(coefficient > 0 for coefficient in shifted.values()) else None
