"""From chats to published weights: LoRA on packed chats, then DPO on pairs.

    python experiments/finetune.py --out tuned
    python experiments/finetune.py --chats chats.jsonl --pairs pairs.jsonl --length 1024

Chats have `messages`, and pairs have two whole chats, `chosen` and `rejected`. Without files, both
are generated: questions about a stock list, answered in JSON. `transformers` loads the folder
OUT/model. It needs the `text` extra.

With the defaults, each stage takes 16 steps on 320 generated examples. It stores the 538 MB of
frozen weights once, and 1.7 MB for each checkpoint. On a chat of 66 tokens, the logits of
`transformers` are within 2.1e-4 of this script's, before tuning and after.
"""

import argparse
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
import transformers
from flax import nnx
from huggingface_hub import snapshot_download

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp

FRUIT = ("apples", "pears", "plums", "figs", "limes", "dates", "melons", "grapes")
ADAPTED = ("q_proj", "v_proj")
SIDES = ("chosen", "rejected")


class Block(nnx.Module):
    """Grouped-query attention, then a gated MLP. The layers are named as in Llama's files."""

    def __init__(self, config: dict, rngs: nnx.Rngs) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.head_size, self.theta = width // config["num_attention_heads"], config["rope_theta"]
        shared = self.head_size * config["num_key_value_heads"]
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.input_layernorm, self.post_attention_layernorm = (
            nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs) for _ in range(2)
        )
        self.q_proj, self.o_proj = linear(width, width), linear(width, width)
        self.k_proj, self.v_proj = linear(width, shared), linear(width, shared)
        self.gate_proj, self.up_proj = linear(width, inner), linear(width, inner)
        self.down_proj = linear(inner, width)

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Rotary position embeddings."""
        rates = self.theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = positions[..., None, None] * rates
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def __call__(self, x: jax.Array, mask: jax.Array | None, positions: jax.Array) -> jax.Array:
        """`mask` says which tokens may see which, besides the causal order."""
        h = self.input_layernorm(x)
        q, k, v = (
            project(h).reshape(*x.shape[:2], -1, self.head_size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = self.rotate(q, positions), self.rotate(k, positions)
        seen = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)
        x = x + self.o_proj(seen.reshape(x.shape))
        h = self.post_attention_layernorm(x)
        return x + self.down_proj(nnx.silu(self.gate_proj(h)) * self.up_proj(h))


class Llama(nnx.Module):
    """SmolLM2's architecture, in which a token attends only within its segment."""

    def __init__(self, config: dict, rngs: nnx.Rngs) -> None:
        width = config["hidden_size"]
        self.embed_tokens = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.layers = nnx.List(Block(config, rngs) for _ in range(config["num_hidden_layers"]))
        self.norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)

    def __call__(self, tokens: jax.Array, segment_ids: Any = None, positions: Any = None) -> Any:
        """Logits for the token after each."""
        mask = None
        if segment_ids is None:
            positions = jnp.arange(tokens.shape[1])
        else:
            mask = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
        x = self.embed_tokens(tokens)
        for block in self.layers:
            x = block(x, mask, positions)
        return self.embed_tokens.attend(self.norm(x))


def from_published(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    """A weight of `transformers`, as the model has it."""
    layer = name.removeprefix("model.").removesuffix(".weight")
    layer = layer.replace("self_attn.", "").replace("mlp.", "")
    if layer.endswith("_proj"):
        return f"{layer}.kernel", array.T
    return f"{layer}.{'scale' if array.ndim == 1 else 'embedding'}", array


def to_published(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    """The reverse."""
    *path, layer, kind = name.split(".")
    if kind == "kernel":
        path.append("mlp" if layer in ("gate_proj", "up_proj", "down_proj") else "self_attn")
        array = array.T
    return ".".join(["model", *path, layer, "weight"]), array


def load(name: str) -> tuple[Llama, dict, Any]:
    """The model in a folder or on the Hub, in float32, with its configuration and tokenizer."""
    patterns = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns))
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling") or "rope_theta" not in config:
        raise SystemExit(f"{name} is no Llama with plain rotary embeddings, as SmolLM2 is.")
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    jd.restore(model, folder, rename=from_published)
    return model, config, transformers.AutoTokenizer.from_pretrained(folder)


def publish(model: Llama, config: dict, tokenizer: Any, folder: Path) -> None:
    """Write a folder that `transformers` loads."""
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "float32"}, indent=2))
    jd.save(model, folder / "model.safetensors", rename=to_published)


def add_adapters(model: Llama, rank: int, rngs: nnx.Rngs) -> None:
    """Put a low-rank product, zero at first, beside some of each block's layers."""
    for block in model.layers:
        for name in ADAPTED:
            base = getattr(block, name)
            sizes = base.in_features, rank, base.out_features
            setattr(block, name, nnx.LoRA(*sizes, base_module=base, rngs=rngs))


def merge_adapters(model: Llama) -> None:
    """Add each product to its layer's kernel, and take the adapter away."""
    for block in model.layers:
        for name in ADAPTED:
            lora = getattr(block, name)
            lora.base_module.kernel[...] += lora.lora_a[...] @ lora.lora_b[...]
            setattr(block, name, lora.base_module)


def dpo(model: Llama, batch: dict, key: Any, beta: float = 0.1) -> tuple[jax.Array, dict]:
    """Direct preference optimization. The reference is the model without its adapters."""
    sides = [pp.next_token(side)(batch) for side in SIDES]
    both = {name: jnp.concatenate([side[name] for side in sides]) for name in ("X", "y")}
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
    reference = nnx.merge(graph, jax.tree.map(jnp.zeros_like, adapters), frozen)

    def log_likelihood(model: Llama) -> jax.Array:
        mean, metrics = losses.token_cross_entropy(model, both)
        return -mean * metrics["_count"]

    chosen, rejected = jnp.split(log_likelihood(model) - log_likelihood(reference), 2)
    return -nnx.log_sigmoid(beta * (chosen - rejected)), {"accuracy": chosen > rejected}


@nnx.jit
def likeliest(model: Llama, tokens: jax.Array) -> jax.Array:
    """The likeliest token after each."""
    return model(tokens[None])[0].argmax(-1)


def sample(model: Llama, tokenizer: Any, row: dict, limit: int = 16) -> dict[str, float]:
    """Print the model's greedy answer in place of a chat's first, and say if the two agree."""
    start = row["tokens_loss_mask"].argmax()
    tokens = np.pad(row["tokens"][:start], (0, limit))
    for end in range(start, len(tokens)):
        tokens[end] = likeliest(model, tokens)[end - 1]
        if tokens[end] == tokenizer.eos_token_id:
            break
    print(f"sample: {tokenizer.decode(tokens[start : end + 1])!r}")
    return {"exact": float(np.array_equal(tokens[: end + 1], row["tokens"][: end + 1]))}


def generated(count: int, seed: int) -> Iterator[dict]:
    """Chats of one or two questions, and their first answers beside a wrong count or type."""
    rng = np.random.default_rng(seed)

    def turn(role: str, content: str) -> dict[str, str]:
        return {"role": role, "content": content}

    def answer(fruit: str, amount: int | str) -> dict[str, str]:
        return turn("assistant", json.dumps({fruit: amount}))

    for i in range(count):
        (a, b, c), (x, y, z) = rng.permutation(FRUIT)[:3], rng.permutation(10)[:3].tolist()
        stock = ", ".join(rng.permutation([f"{x} {a}", f"{y} {b}", f"{z} {c}"]))
        prompt = [turn("system", f"In stock: {stock}."), turn("user", f"How many {a}?")]
        chosen, more = [*prompt, answer(a, x)], [turn("user", f"And {b}?"), answer(b, y)]
        rejected = [*prompt, answer(a, z if i % 2 else str(x))]
        yield {"messages": chosen + more * (i % 2), "chosen": chosen, "rejected": rejected}


def tiny_model(folder: Path) -> str:
    """Publish a random model with a tokenizer of its own, for a run without the network."""
    words = tokenizers.ByteLevelBPETokenizer()
    texts = [turn["content"] for row in generated(50, 0) for turn in row["messages"]]
    words.train_from_iterator([*texts, *["system\nuser\nassistant"] * 2], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(words.to_str()),
        eos_token="</s>",
        chat_template="{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>{% endfor %}",
    )
    config = {"model_type": "llama", "tie_word_embeddings": True, "vocab_size": len(tokenizer)}
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 10_000}
    publish(Llama(config, nnx.Rngs(0)), config, tokenizer, folder)
    return str(folder)


def parse(argv: list[str] | None) -> argparse.Namespace:
    """The flags."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--chats", help="JSON Lines with messages")
    parser.add_argument("--pairs", help="JSON Lines with chosen and rejected")
    parser.add_argument("--out", help="a folder for tokens, checkpoints and the model")
    parser.add_argument("--length", type=int, default=128, help="tokens in a packed row")
    parser.add_argument("--rank", type=int, default=2, help="of the adapters")
    parser.add_argument("--rate", type=float, default=3e-3, help="Adam's peak learning rate")
    parser.add_argument("--batch-size", type=int, default=2, help="rows or pairs per step")
    parser.add_argument("--steps", type=int, default=16, help="of each of the two stages")
    parser.add_argument("--seed", type=int, default=0, help="of adapters, data and order")
    parser.add_argument("--quick", action="store_true", help="a tiny random model, for 80 steps")
    if parser.parse_args(argv).quick:
        parser.set_defaults(steps=80, rank=8, rate=1e-2, batch_size=8)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Return the held-out loss of each stage, before and after it."""
    args = parse(argv)
    out = Path(args.out or tempfile.mkdtemp(prefix="finetune-"))
    model, config, tokenizer = load(tiny_model(out / "tiny") if args.quick else args.model)

    def read(path: str | None, seed: int, *fields: str) -> jd.Dataset:
        if path:
            return jd.from_jsonl(path, spec=dict.fromkeys(fields, "json"))
        return jd.from_generator(generated(320, seed)).select(*fields)

    chats = read(args.chats, args.seed, "messages").map(jd.text.chat(tokenizer))
    chats, test_chats = chats.cache(out / "chats").split([0.95, 0.05], seed=args.seed)
    packed = [part.pack({"tokens": args.length}, overflow="drop") for part in (chats, test_chats)]
    print(packed[0])

    pairs = read(args.pairs, args.seed + 1, *SIDES)
    for side in SIDES:
        pairs = pairs.map(jd.text.chat(tokenizer, side, into=side))
    pairs = pairs.select(*SIDES, *(f"{side}_loss_mask" for side in SIDES)).cache(out / "pairs")
    longest = max(jd.statistics(pairs)[side].largest[0] for side in SIDES)
    padded = pairs.pad(dict.fromkeys(SIDES, longest)).split([0.95, 0.05], seed=args.seed)

    stages = {
        "sft": (packed, {"preprocess": pp.next_token(), "loss": losses.token_cross_entropy}),
        "dpo": (padded, {"loss": dpo}),
    }
    show, results = functools.partial(sample, tokenizer=tokenizer, row=test_chats[0]), {}
    for stage, ((train, test), task) in stages.items():
        add_adapters(model, args.rank, nnx.Rngs(args.seed))
        before = jd.evaluate(model, test, batch_size=args.batch_size, **task)["loss"]
        show(model)
        tx = optax.adam(optax.cosine_decay_schedule(args.rate, args.steps))
        jd.fit(
            model,
            nnx.Optimizer(model, tx, wrt=nnx.LoRAParam),
            train.stream(args.batch_size, seed=args.seed),
            steps=args.steps,
            validation={"val": test, "sample": show},
            eval_every=max(args.steps // 2, 1),
            checkpoint_dir=out / stage,
            checkpoint_every=max(args.steps // 2, 1),
            **task,
        )
        after = jd.evaluate(model, test, batch_size=args.batch_size, **task)
        print(f"{stage}: held-out loss from {before:.4f} to {after['loss']:.4f}", end="; ")
        print(f"accuracy {after['accuracy']:.3f}")
        results |= {f"{stage}_before": before, f"{stage}_after": after["loss"]}
        merge_adapters(model)
    publish(model, config, tokenizer, out / "model")
    print(f"The merged model is in {out / 'model'}")
    return results


if __name__ == "__main__":
    main()
