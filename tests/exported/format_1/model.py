"""A function for each kind of call. `load` supplies support.NAMES."""

# Sequential.forward


def call_0(weights, args, kwargs):
    expect('the default dtype', torch.get_default_dtype(), torch.float32)
    expect('len(args)', len(args), 1)
    expect_tensor('args[0]', args[0], torch.float32, 'cpu', 2)
    expect('the keywords', sorted(kwargs), [])
    s0 = args[0].shape[0]
    s1 = args[0].shape[1]
    sizes.values = [s0, s1]
    expect('args[0].shape', tuple(args[0].shape), (s0, 4))
    if not (s0 >= 2):
        raise unmet('s0 >= 2', {'s0 = args[0].shape[0]': s0})
    if not (s1 >= 2):
        raise unmet('s1 >= 2', {'s1 = args[0].shape[1]': s1})
    if not (s1 == 4):
        raise unmet('s1 == 4', {'s1 = args[0].shape[1]': s1})
    t0 = with_strides('args[0]', args[0], (4, 1), True)
    t1 = weights['0.weight']  # f32[3, 4]
    t2 = weights['0.bias']  # f32[3]
    s0, s1, = sizes.values
    # linear.py:134  return F.linear(input, self.weight, self.bias)
    t3 = prims.permute(t1, (1, 0))  # f32[4, 3]
    t5 = aten.addmm(t2, t0, t3)  # f32[s0, 3]
    del t3
    # activation.py:432  return torch.tanh(input)
    t7 = prims.tanh(t5)  # f32[s0, 3]
    del t5
    t6 = restride(t7, (3, 1))  # f32[s0, 3]
    return t6


def call_1(weights, args, kwargs):
    expect('the default dtype', torch.get_default_dtype(), torch.float32)
    expect('len(args)', len(args), 1)
    expect_tensor('args[0]', args[0], torch.float32, 'cpu', 2)
    expect('the keywords', sorted(kwargs), [])
    s0 = args[0].shape[1]
    sizes.values = [s0]
    expect('args[0].shape', tuple(args[0].shape), (1, 4))
    if not (s0 >= 2):
        raise unmet('s0 >= 2', {'s0 = args[0].shape[1]': s0})
    if not (s0 == 4):
        raise unmet('s0 == 4', {'s0 = args[0].shape[1]': s0})
    t0 = with_strides('args[0]', args[0], (4, 1), True)
    t1 = weights['0.weight']  # f32[3, 4]
    t2 = weights['0.bias']  # f32[3]
    s0, = sizes.values
    # linear.py:134  return F.linear(input, self.weight, self.bias)
    t3 = prims.permute(t1, (1, 0))  # f32[4, 3]
    t4 = aten.addmm(t2, t0, t3)  # f32[1, 3]
    del t3
    # activation.py:432  return torch.tanh(input)
    t6 = prims.tanh(t4)  # f32[1, 3]
    del t4
    t5 = restride(t6, (3, 1))  # f32[1, 3]
    return t5


CALLS = [call_0, call_1]
