"""One ordinary job from each of nine libraries, written as its tutorials write it.

A job takes the compiler, applies it to one model, and returns a function that does one pass. Each pass draws
new inputs from the global generators, and returns what a user would look at.
"""

import io
import pydoc_data.topics
import random
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

Compiler = Callable[[Any], Any]
Pass = Callable[[], dict[str, Any]]
JOBS: dict[str, Callable[[Compiler], Pass]] = {}


def job(build: Callable[[Compiler], Pass]) -> Callable[[Compiler], Pass]:
    JOBS[build.__name__] = build
    return build


def sentences(count: int) -> list[str]:
    """From Python's language reference."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    return random.sample(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,200}\.", text), count)


def photographs() -> list[Tensor]:
    from sklearn.datasets import load_sample_images

    return [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]


def speech(text: str, rate: int) -> Any:
    from scipy import signal
    from scipy.io import wavfile

    sound = subprocess.run(["espeak-ng", "--stdout"], input=text.encode(), capture_output=True, check=True)
    spoken_rate, samples = wavfile.read(io.BytesIO(sound.stdout))
    return signal.resample_poly(samples / 2**15, rate, spoken_rate)


def weights(model: nn.Module) -> Tensor:
    return torch.cat(
        [weight.detach().flatten()[:1000] for weight in model.parameters() if weight.requires_grad]
    )


@job
def trainer_lora(compiler: Compiler) -> Pass:
    import peft
    import transformers as hf

    name = "distilbert/distilgpt2"
    tokenizer = hf.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, fan_in_fan_out=True)
    model = compiler(peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(name), lora))
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def run() -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            arguments = hf.TrainingArguments(
                folder,
                per_device_train_batch_size=3,
                num_train_epochs=1,
                learning_rate=2e-4,
                save_strategy="no",
                use_cpu=True,
            )
            examples = [tokenizer(text) for text in sentences(11)]
            loss = hf.Trainer(model, arguments, collator, examples).train().training_loss
        return {"loss": loss, "weights": weights(model)}

    return run


@job
def whisper(compiler: Compiler) -> Pass:
    import transformers as hf

    name, rate = "openai/whisper-tiny", 16_000
    processor = hf.WhisperProcessor.from_pretrained(name)
    model = compiler(hf.WhisperForConditionalGeneration.from_pretrained(name))

    def transcribe(text: str) -> Tensor:
        features = processor(speech(text, rate), sampling_rate=rate, return_tensors="pt").input_features
        return model.generate(features, language="en", task="transcribe", max_new_tokens=48)[0]

    return lambda: {"tokens": torch.cat([transcribe(text) for text in sentences(2)])}


@job
def diffusers_sampling(compiler: Compiler) -> Pass:
    from diffusers import DDIMPipeline

    pipeline = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipeline.unet = compiler(pipeline.unet)

    def sample(count: int) -> Any:
        return pipeline(batch_size=count, num_inference_steps=3, output_type="np").images

    return lambda: {"one image": sample(1), "several": sample(random.randint(2, 3))}


@job
def timm_training(compiler: Compiler) -> Pass:
    import timm
    import timm.data
    import timm.loss
    import timm.optim

    photos = photographs()
    model = compiler(
        timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2, drop_path_rate=0.1)
    )
    optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=1e-3, weight_decay=1e-4)
    augment = timm.data.create_transform(112, is_training=True, use_prefetcher=False)
    mixup, criterion = timm.data.Mixup(0.2, 1.0, num_classes=2), timm.loss.SoftTargetCrossEntropy()

    def run() -> dict[str, Any]:
        labels = random.choices(range(2), k=32 + 2 * random.randint(1, 7))
        losses = []
        for batch in DataLoader([(augment(photos[label]), label) for label in labels], batch_size=16):
            images, targets = mixup(*batch)
            loss = criterion(model(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return {"losses": losses, "weights": weights(model)}

    return run


@job
def sentence_encoding(compiler: Compiler) -> Pass:
    from sentence_transformers import SentenceTransformer

    model = compiler(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"))
    return lambda: {"embeddings": model.encode(sentences(random.randint(130, 190)))}


@job
def torchvision_detection(compiler: Compiler) -> Pass:
    from torchvision.models import detection
    from torchvision.transforms import RandomCrop

    photos = photographs()
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=5)
    # With random weights and no statistics, the features vanish and all boxes get the same score.
    torch.optim.swa_utils.update_bn([model.transform(photos)[0].tensors], model.backbone)
    model = compiler(model.eval())

    def crop() -> Tensor:
        return RandomCrop((random.randint(250, 420), random.randint(300, 640)))(random.choice(photos))

    @torch.no_grad()
    def run() -> dict[str, Any]:
        found = [result for _ in range(6) for result in model([crop(), crop()])]
        return {key: torch.cat([result[key][:5] for result in found]) for key in found[0]}

    return run


@job
def geometric(compiler: Compiler) -> Pass:
    from torch_geometric import datasets, loader
    from torch_geometric.nn import GCNConv, global_mean_pool

    class GCN(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.convs = nn.ModuleList([GCNConv(64, 128), GCNConv(128, 128), GCNConv(128, 128)])
            self.head = nn.Linear(128, 10)

        def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
            for conv in self.convs:
                x = conv(x, edge_index).relu()
            return self.head(F.dropout(global_mean_pool(x, batch), 0.5, self.training))

    graphs = datasets.FakeDataset(num_graphs=500, avg_num_nodes=60, avg_degree=4, task="graph")
    model = compiler(GCN())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def run() -> dict[str, Any]:
        losses = []
        for data in loader.DataLoader(graphs, batch_size=64, shuffle=True):
            loss = F.cross_entropy(model(data.x, data.edge_index, data.batch), data.y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return {"losses": losses, "weights": weights(model)}

    return run


@job
def lightning_fit(compiler: Compiler) -> Pass:
    import lightning
    from sklearn.datasets import load_digits

    class Classifier(lightning.LightningModule):
        """The network of PyTorch's MNIST example."""

        def __init__(self) -> None:
            super().__init__()
            features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
            head = nn.Dropout(0.25), nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)
            self.layers = nn.Sequential(*features, *head)

        def forward(self, images: Tensor) -> Tensor:
            return self.layers(images)

        def training_step(self, batch: list[Tensor], _index: int) -> Tensor:
            loss = F.cross_entropy(self(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch: list[Tensor], _index: int) -> None:
            self.log("validation_loss", F.cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    digits = load_digits()
    images = F.interpolate(torch.tensor(digits.images).float()[:, None] / 16, 28, mode="bilinear")
    labels = torch.tensor(digits.target)
    model = compiler(Classifier())

    def some(count: int) -> DataLoader:
        chosen = torch.randperm(len(images))[: count + random.randint(2, 60)]
        return DataLoader(TensorDataset(images[chosen], labels[chosen]), batch_size=64)

    def run() -> dict[str, Any]:
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
        trainer.fit(model, some(640), some(128))
        return {**trainer.callback_metrics, "weights": weights(model)}

    return run


@job
def stable_baselines(compiler: Compiler) -> Pass:
    from stable_baselines3 import PPO

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=500, seed=0, device="cpu")
    agent.policy = compiler(agent.policy)

    def run() -> dict[str, Any]:
        agent.learn(500, reset_num_timesteps=False)
        return {
            "episodes": [episode["l"] for episode in agent.ep_info_buffer],
            "weights": weights(agent.policy),
        }

    return run
