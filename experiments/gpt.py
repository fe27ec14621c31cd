"""A small GPT, pre-trained on packed text from a TFDS builder.

    python experiments/gpt.py --dataset imdb_reviews --field text
    python experiments/gpt.py --pretrained distilbert/distilgpt2 --steps 0

Without --dataset it reads Python's language reference, through the builder below. The small model
reads bytes; a pretrained one needs the `pretrained` extra.

With this model, distilgpt2's perplexity on 24 paragraphs of the reference is 81.5915 from
`evaluate` on packed rows, 81.5915 a paragraph at a time, and 81.5905 from `transformers`.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tensorflow_datasets as tfds
from flax import nnx

import jaxdata as jd
from jaxdata import losses
from jaxdata import preprocess as pp

Encode = Callable[[list[bytes]], list[list[int]]]


class PythonReference(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    """The paragraphs of the topics that Python's `help` shows."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, str]]]:
        from pydoc_data.topics import topics

        found = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
        return enumerate({"text": text} for text in sorted(found) if len(text) > 40)


class Block(nnx.Module):
    """Attention, then an MLP. The layers are named as in GPT-2's checkpoints."""

    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn_c_attn = nnx.Linear(width, 3 * width, rngs=rngs)
        self.attn_c_proj = nnx.Linear(width, width, rngs=rngs)
        self.mlp_c_fc = nnx.Linear(width, 4 * width, rngs=rngs)
        self.mlp_c_proj = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """`mask` says which tokens may see which, besides the causal order."""
        q, k, v = jnp.unstack(
            self.attn_c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3, self.heads, -1), axis=2
        )
        seen = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)
        x = x + self.attn_c_proj(seen.reshape(x.shape))
        return x + self.mlp_c_proj(nnx.gelu(self.mlp_c_fc(self.ln_2(x))))


class GPT(nnx.Module):
    """GPT-2's architecture, in which a token attends only within its segment."""

    def __init__(
        self, vocabulary: int, length: int, width: int, layers: int, heads: int, rngs: nnx.Rngs
    ) -> None:
        small = nnx.initializers.normal(0.02)
        self.wte = nnx.Embed(vocabulary, width, embedding_init=small, rngs=rngs)
        self.wpe = nnx.Embed(length, width, embedding_init=small, rngs=rngs)
        self.h = nnx.List(Block(width, heads, rngs) for _ in range(layers))
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array, segment_ids: Any = None, positions: Any = None) -> Any:
        """Logits for the token after each."""
        mask = None
        if segment_ids is not None:
            mask = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
        x = self.wte(tokens) + self.wpe(
            jnp.arange(tokens.shape[1]) if positions is None else positions
        )
        for block in self.h:
            x = block(x, mask)
        return self.wte.attend(self.ln_f(x))


def pretrained(name: str) -> tuple[GPT, Encode]:
    """A GPT-2 from the Hugging Face Hub, and its tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    sizes = (config[key] for key in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head"))
    model = GPT(*sizes, nnx.Rngs(0))
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    weights = {key.removeprefix("transformer.").replace(".", "_"): v for key, v in stored.items()}
    for (*layer, kind), variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        variable[...] = weights[
            "_".join([*map(str, layer), "bias" if kind == "bias" else "weight"])
        ]
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))

    def encode(texts: list[bytes]) -> list[list[int]]:
        return [each.ids for each in tokenizer.encode_batch([text.decode() for text in texts])]

    return model, encode


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Return the test perplexity, and that of predicting the training tokens' frequencies."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--dataset", help="a TFDS name")
    parser.add_argument("--field", default="text", help="its text")
    parser.add_argument("--pretrained", help="a GPT-2 on the Hugging Face Hub to start from")
    parser.add_argument("--tokens-dir", help="a folder that keeps the tokens between runs")
    parser.add_argument("--length", type=int, default=128, help="tokens in a packed row")
    parser.add_argument("--width", type=int, default=96, help="of the small model")
    parser.add_argument("--batch-size", type=int, default=16, help="rows per step")
    parser.add_argument("--steps", type=int, default=1500, help="to train for")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="a tiny model, for 600 steps")
    if parser.parse_args(argv).quick:
        parser.set_defaults(steps=600, length=32, width=32)
    args = parser.parse_args(argv)

    if args.pretrained:
        model, encode = pretrained(args.pretrained)
    else:
        model = GPT(256, args.length, args.width, 2, 4, nnx.Rngs(args.seed))

        def encode(texts: list[bytes]) -> list[list[int]]:
            return [list(text) for text in texts]

    texts = jd.load(args.dataset or PythonReference, fields=[args.field])
    tokens = texts.map(
        lambda batch: {"tokens": encode(list(batch[args.field]))},
        spec={"tokens": jd.Field((None,), np.uint16)},
        batched=True,
    ).cache(args.tokens_dir, version=args.pretrained or "bytes")
    train, test = (
        part.pack({"tokens": args.length}, overflow="split")
        for part in tokens.split([0.95, 0.05], seed=args.seed)
    )
    print(train)

    task = {"preprocess": pp.next_token(), "loss": losses.token_cross_entropy}
    if args.steps:
        rate = optax.cosine_decay_schedule(1e-4 if args.pretrained else 5e-3, args.steps)
        stream = train.stream(args.batch_size, seed=args.seed)
        jd.fit(model, optax.adamw(rate), stream, steps=args.steps, **task)
    perplexity = math.exp(jd.evaluate(model, test, batch_size=args.batch_size, **task)["loss"])

    seen, asked = (np.ravel(pp.next_token()(d[:4096].to_arrays())["y"]) for d in (train, test))
    counts = 1 + np.bincount(seen[seen >= 0], minlength=model.wte.num_embeddings)
    unigram = math.exp(-np.log(counts[asked[asked >= 0]] / counts.sum()).mean())
    print(f"test perplexity {perplexity:.2f}; the tokens' frequencies give {unigram:.2f}")
    return {"perplexity": perplexity, "unigram": unigram}


if __name__ == "__main__":
    main()
