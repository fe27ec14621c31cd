"""What is measured, and which ratios are reported."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple


class Case(NamedTuple):
    """One pipeline. A cold case starts with an empty cache folder; others with a filled one."""

    name: str
    call: str
    options: dict[str, Any] = {}  # noqa: RUF012
    needs: tuple[str, ...] = ()
    cold: bool = False


class Work(NamedTuple):
    """Cases that do the same work, on the files of `data`. `once` times a single pass."""

    title: str
    data: str
    cases: list[Case]
    once: bool = False


JPEGS = 1000
TF = ("tensorflow",)
TFDS = ("tensorflow", "tensorflow_datasets")
GRAIN = ("grain", "array_record", "tensorflow_datasets")
LOADERS = {"tf.data": "tensorflow", "Grain": "grain", "PyTorch": "torch"}

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def stand_in(images: Sequence[str] = ("0.9x",), tokens: Sequence[str] = ("500000",)) -> Work:
    """A step that only waits, at these rates a second; "0.9x" is a share of our loader's own."""
    jobs = [("resnet18", "JPEG records", images), ("gpt2", "packed text", tokens)]
    return Work("A step that only waits", "device", [
        Case(f"{loader}, {title} at {rate}", "stand_in.fit",
             {"job": job, "rate": rate, "loader": loader}, needs)
        for job, title, rates in jobs
        for rate in rates
        for loader, needs in [("jaxdata", ()), ("PyTorch", ("torch",))]
    ])  # fmt: skip


WORKS = {
    "fashion": Work("Fashion-MNIST, batch 128", "fashion", [
        Case("jaxdata", "ours.fashion"),
        Case("NumPy limit", "peers.numpy_limit"),
        Case("jaxdata, no cache yet", "ours.fashion", cold=True),
        Case("jaxdata, 10x the data", "ours.fashion_tenfold"),
        Case("tutorial recipe", "tf_data.tutorial", needs=TFDS),
        Case("tuned tf.data", "tf_data.fashion", needs=TFDS),
        Case("tf.data, gathering", "tf_data.gather", needs=TFDS),
        Case("Grain, in memory", "peers.grain_memory", needs=("grain",)),
        Case("Grain, ArrayRecord", "peers.grain_records", needs=GRAIN),
        Case("PyTorch", "peers.torch_fashion", needs=("torch",)),
    ]),
    **{
        f"fashion-{n}": Work(f"Fashion-MNIST, batch {n:,}", "fashion", [
            Case("jaxdata", "ours.fashion", {"batch": n}),
            Case("NumPy limit", "peers.numpy_limit", {"batch": n}),
        ])
        for n in (32, 1024)
    },
    "jpeg": Work("500x375 JPEGs to 224x224", "jpeg", [
        Case("jaxdata", "ours.jpeg"),
        Case("tuned tf.data", "tf_data.jpeg", needs=TF),
        Case("jaxdata, 1 thread", "ours.jpeg", {"threads": 1}),
        Case("jaxdata, 10x the data", "ours.jpeg", {"name": "tenfold"}),
        Case("Grain", "peers.grain_jpeg", needs=GRAIN),
        Case("PyTorch", "peers.torch_jpeg", needs=("torch", *GRAIN[1:])),
        Case("jaxdata, cached", "ours.jpeg", {"cache": True}),
        Case("tf.data, cached", "tf_data.jpeg_cached", needs=TF),
    ]),
    "crop": Work("JPEGs, random resized crop and flip", "jpeg", [
        Case("jaxdata", "ours.crop"),
        Case("tuned tf.data", "tf_data.jpeg", {"cropped": True}, TF),
        Case("jaxdata, 1 thread", "ours.crop", {"threads": 1}),
    ]),
    "tiny": Work("16x16 JPEG records, cropped on one thread", "tiny", [
        Case("jaxdata", "lossy.tiny_crop"),
        Case("bare loop", "lossy.bare_crop"),
    ]),
    "small": Work("Random resized crop from a cache of side 256", "jpeg", [
        Case("jaxdata, pixels", "lossy.crop"),
        Case("jaxdata, JPEG", "lossy.crop", {"quality": 90}),
        Case("jaxdata, the originals", "ours.crop"),
        Case("tuned tf.data, pixels", "lossy.tf_crop", needs=TF),
        Case("tuned tf.data, JPEG", "lossy.tf_crop", {"quality": 90}, TF),
    ]),
    "large": Work("4000x3000 photographs to 224x224", "large", [
        Case("jaxdata, fast_decode", "lossy.large", {"fast": True}),
        Case("jaxdata, full decoding", "lossy.large", {"fast": False}),
    ]),
    "python": Work("A pure-Python transform", "fashion", [
        Case("jaxdata, 2 processes", "workers.python", {"processes": 2}),
        Case("jaxdata, 1 thread", "workers.python", {"threads": 0}),
        Case("PyTorch, 2 workers", "workers.torch_python", needs=("torch",)),
        Case("Grain, 2 workers", "workers.grain_python", needs=("grain",)),
    ]),
    "nothing": Work("A transform that does nothing", "fashion", [
        Case("jaxdata", "workers.nothing"),
    ]),
    "handover": Work("224x224 crops of JPEGs through processes", "jpeg", [
        Case("jaxdata, 2 processes", "workers.handover"),
    ]),
    "records": Work("A million small Examples, first pass", "records", [
        Case("jaxdata", "ours.records", cold=True),
        Case("tuned tf.data", "tf_data.records", {"interleaved": True}, TF),
        Case("tf.data, in file order", "tf_data.records", needs=TF),
        Case("jaxdata, building its cache", "ours.records", {"cache": "auto"}, cold=True),
        Case("jaxdata, a tenth of the data", "ours.records", {"pattern": "tenth"}, cold=True),
    ], once=True),
    **{
        f"csv-{name}": Work(f"100 MB of CSV, {title}", "csv", [
            Case("jaxdata", "tables.ours", {"name": name}),
            Case("bare Arrow reader", "tables.arrow", {"name": name, "block_size": block_size}),
            Case("pandas", "tables.pandas", {"name": name}),
        ], once=True)
        for name, title, block_size in [
            ("numbers", "numbers", 1 << 20), ("text", "text", 1 << 20),
            ("wide", "5,000 columns", 16 << 20),
        ]
    },
    "parquet": Work("Fashion-MNIST from Parquet, batch 128", "parquet", [
        Case("jaxdata", "columnar.parquet"),
        Case("datasets, PNG", "columnar.hugging_face", needs=("datasets",)),
        Case("datasets, decoded beforehand", "columnar.hugging_face_decoded", needs=("datasets",)),
        Case("jaxdata, no cache yet", "columnar.parquet", cold=True),
        Case("jaxdata from TFDS, no cache yet", "ours.fashion", cold=True),
    ]),
    **{
        kind: Work(f"10 GB of compressed {title}, shuffled", "disk", [
            Case("jaxdata", "disk.ours", {"kind": kind}, (module,)),
            Case("chunks in order", "disk.in_order", {"kind": kind}, (module,)),
            Case("chunks in order, 16 at once", "disk.in_order", {"kind": kind, "ahead": 16},
                 (module,)),
            Case("Grain, by chunks", "disk.grain_blocks", {"kind": kind}, (module, "grain")),
        ])
        for kind, title, module in [("hdf5", "HDF5", "h5py"), ("zarr", "Zarr", "tensorstore")]
    },
    "concat": Work("Two cached datasets end to end, batch 128", "fashion", [
        Case("jaxdata, both", "columnar.concatenated"),
        Case("jaxdata, one of them", "ours.fashion"),
    ]),
    "tar": Work("JPEGs in tar shards to 224x224", "tar", [
        Case("jaxdata", "files.our_tar"),
        Case("tuned webdataset", "files.webdataset_tar", needs=("webdataset", "torch")),
        Case("webdataset, Pillow", "files.webdataset_tar", {"pillow": True},
             ("webdataset", "torch")),
    ]),
    "jsonl": Work("200 MB of JSON Lines, first pass", "jsonl", [
        Case("jaxdata", "files.our_jsonl", cold=True),
        Case("pyarrow.json", "files.arrow_jsonl", {"batches": False}),
        Case("pyarrow.json, to batches", "files.arrow_jsonl", {"batches": True}),
        Case("datasets", "files.datasets_jsonl", needs=("datasets",)),
        Case("jaxdata, building its cache", "files.our_jsonl", {"cache": "auto"}, cold=True),
    ], once=True),
    "pack": Work("Packed text, rows of 1,024", "text", [
        Case("jaxdata, best fit", "sequences.pack", {"method": "best_fit"}),
        Case("Grain, first fit", "sequences.grain_pack",
             {"packer": "FirstFitPack", "num_packing_bins": 32}, ("grain",)),
        Case("Grain, best fit", "sequences.grain_pack",
             {"packer": "BestFitPack", "num_packing_bins": 32}, ("grain",)),
        Case("jaxdata, concatenated", "sequences.pack", {"method": "concatenate"}),
        Case("Grain, concatenated", "sequences.grain_pack", {"packer": "ConcatThenSplit"},
             ("grain",)),
    ]),
    "pad": Work("Token records padded to 256", "text", [
        Case("jaxdata", "sequences.pad", {"cache": False}),
        Case("jaxdata, cached", "sequences.pad", {"cache": True}),
        Case("tuned tf.data", "sequences.tf_pad", needs=TF),
    ]),
    "tokenize": Work("Tokenizing with GPT-2's tokenizer", "text", [
        Case("jaxdata, into a cache", "sequences.tokenize", {"cache": True}),
        Case("bare tokenizer", "sequences.tokenize", {"cache": False}),
    ]),
    "windows": Work("4-step windows of 100-step episodes of JPEGs", "episodes", [
        Case("jaxdata", "sequences.windows"),
        Case("from whole episodes", "sequences.whole_episodes"),
    ]),
    "sound": Work("One-second crops of 30 s FLAC files", "sounds", [
        Case("jaxdata", "media.crops"),
        Case("whole decoding", "media.peer_crops", {"how": "whole"}),
        Case("soundfile, seeking", "media.peer_crops", {"how": "seek"}),
        Case("pedalboard", "media.peer_crops", {"how": "pedalboard"}, ("pedalboard",)),
    ]),
    "video": Work("16-frame clips of 320x240 H.264", "videos", [
        Case("jaxdata", "media.clips"),
        Case("PyAV seek loop", "media.pyav_clips"),
        Case("decord", "media.decord_clips", needs=("decord",)),
    ]),
    "mlp": Work("Training an MLP 784-128-10", "fashion", [
        Case("jaxdata", "training.fit", {"model": "mlp"}),
        Case("bare step", "training.bare", {"model": "mlp"}),
        Case("jaxdata, streamed", "training.fit", {"model": "mlp", "resident": False}),
        Case("tutorial loop", "training.tutorial", {"model": "mlp"}, TFDS),
        Case("tutorial loop, noise compiled", "training.tutorial",
             {"model": "mlp", "eager": False}, TFDS),
    ]),
    "cnn": Work("Training a CNN", "fashion", [
        Case("jaxdata", "training.fit", {"model": "cnn"}),
        Case("bare step", "training.bare", {"model": "cnn"}),
    ]),
    **{
        f"loop-{model}": Work(f"{title} in a loop of your own", "fashion", [
            Case("jaxdata, make_train_step", "training.own_loop", {"ours": True, "model": model}),
            Case("nnx.jit", "training.own_loop", {"ours": False, "model": model}),
        ])
        for model, title in [("mlp", "An MLP 784-128-10"), ("narrow", "Six layers of 16")]
    },
    "save": Work("The stall of saving 1 GB", "fashion", [
        Case("jaxdata", "training.saving", {"blocking": False}),
        Case("a blocking save", "training.saving", {"blocking": True}),
    ]),
    "augment": Work("Augmenting 224x224 images on the device", "", [
        Case(f"jaxdata, {name}", "augment.compiled", {"name": name})
        for name in ("rand_augment", "color_jitter")
    ]),
    **{
        f"device-{model}": Work(f"{title} on CIFAR-shaped data", "", [
            Case("jaxdata", "accelerator.fit", {"job": model}),
            Case("jaxdata, streamed", "accelerator.fit", {"job": model, "resident": False}),
            Case("bare step", "accelerator.bare", {"job": model}),
            *(
                Case(loader, "accelerator.fit", {"job": model, "loader": loader}, (module,))
                for loader, module in LOADERS.items()
            ),
        ])
        for model, title in [("mlp", "An MLP"), ("cnn", "A CNN")]
    },
    **{
        f"device-{job}": Work(title, "device", [
            Case("jaxdata", "accelerator.fit", {"job": job}),
            Case("bare step", "accelerator.bare", {"job": job}),
            Case("PyTorch", "accelerator.fit", {"job": job, "loader": "PyTorch"}, ("torch",)),
        ])
        for job, title in [
            ("resnet18", "ResNet-18 from JPEG records"),
            ("resnet50", "ResNet-50 from JPEG records"),
            ("gpt2", "GPT-2 124M from packed text, in tokens"),
        ]
    },
    "device-cores": Work("Decoding and cropping JPEGs, by cores", "device", [
        case
        for n in sorted({1, CORES, *(n for n in (4, 16, 64) if n < CORES)})
        for case in [
            Case(f"jaxdata, threads={n}", "jobs.crops", {"threads": n}),
            Case(f"PyTorch, num_workers={n}", "jobs.torch_crops", {"workers": n}, ("torch",)),
        ]
    ] + [Case(f"jaxdata, processes={CORES}", "jobs.crops", {"processes": CORES})]),
    "device-resume": Work("ResNet-18, stopped and resumed", "device", [
        Case("jaxdata", "accelerator.resume"),
    ]),
    "stand-in": stand_in(),
    "phases": Work("Fashion-MNIST with a new phase every 10,000 steps", "fashion", [
        Case(f"jaxdata, {'phased' if phased else 'plain'}{name}", "phases.fashion",
             {"phased": phased, "mixed": bool(name)})
        for name in ("", " mix")
        for phased in (True, False)
    ]),
    "plans": Work("Seeking, inverting and weighting", "", [
        Case("at(10**10) with 1,000 phases", "phases.seek"),
        Case("steps over 100 epochs of 3 million rows", "phases.steps"),
        Case("the same in a mix", "phases.steps", {"mixed": True}),
        Case("weights on 100 million rows", "phases.weights"),
    ]),
    "control": Work("Switching and seeking", "", [
        Case("5,000 switches among 1,000 classes", "ours.switches"),
        Case("at(10**9) in a billion rows", "ours.seek"),
    ]),
}  # fmt: skip

# Work, our case, the peer, and the figure compared. Above 1 is in our favour.
RATIOS = [
    ("fashion", "jaxdata", "tuned tf.data", "rate"),
    ("fashion", "jaxdata", "tf.data, gathering", "rate"),
    ("fashion", "jaxdata", "tutorial recipe", "first"),
    ("fashion", "jaxdata, no cache yet", "tutorial recipe", "first"),
    ("fashion", "jaxdata", "tutorial recipe", "memory"),
    ("fashion", "jaxdata, no cache yet", "tutorial recipe", "memory"),
    ("fashion-32", "jaxdata", "NumPy limit", "rate"),
    ("fashion", "jaxdata", "NumPy limit", "rate"),
    ("fashion-1024", "jaxdata", "NumPy limit", "rate"),
    *(("phases", f"jaxdata, phased{x}", f"jaxdata, plain{x}", "rate") for x in ("", " mix")),
    ("jpeg", "jaxdata", "tuned tf.data", "rate"),
    ("crop", "jaxdata", "tuned tf.data", "rate"),
    ("tiny", "jaxdata", "bare loop", "rate"),
    ("jpeg", "jaxdata, cached", "tuned tf.data", "rate"),
    ("jpeg", "jaxdata, cached", "tf.data, cached", "rate"),
    ("small", "jaxdata, pixels", "jaxdata, the originals", "rate"),
    ("small", "jaxdata, JPEG", "jaxdata, the originals", "rate"),
    ("small", "jaxdata, pixels", "tuned tf.data, pixels", "rate"),
    ("small", "jaxdata, JPEG", "tuned tf.data, JPEG", "rate"),
    ("large", "jaxdata, fast_decode", "jaxdata, full decoding", "rate"),
    *(
        ("python", "jaxdata, 2 processes", peer, "rate")
        for peer in ("jaxdata, 1 thread", "PyTorch, 2 workers", "Grain, 2 workers")
    ),
    ("records", "jaxdata", "tuned tf.data", "rate"),
    ("records", "jaxdata", "tf.data, in file order", "rate"),
    *(
        (f"csv-{name}", "jaxdata", peer, figure)
        for name in ("numbers", "text", "wide")
        for peer in ("bare Arrow reader", "pandas")
        for figure in ("rate", "memory")
    ),
    ("parquet", "jaxdata", "datasets, PNG", "rate"),
    ("parquet", "jaxdata", "datasets, decoded beforehand", "rate"),
    ("parquet", "jaxdata, no cache yet", "jaxdata from TFDS, no cache yet", "first"),
    *(
        (kind, "jaxdata", peer, "rate")
        for kind in ("hdf5", "zarr")
        for peer in ("chunks in order", "chunks in order, 16 at once", "Grain, by chunks")
    ),
    ("concat", "jaxdata, both", "jaxdata, one of them", "rate"),
    ("tar", "jaxdata", "tuned webdataset", "rate"),
    *(
        ("jsonl", "jaxdata", peer, "rate")
        for peer in ("pyarrow.json", "pyarrow.json, to batches", "datasets")
    ),
    ("pack", "jaxdata, best fit", "Grain, first fit", "rate"),
    ("pack", "jaxdata, best fit", "Grain, best fit", "rate"),
    ("pack", "jaxdata, concatenated", "Grain, concatenated", "rate"),
    ("pad", "jaxdata", "tuned tf.data", "rate"),
    ("pad", "jaxdata, cached", "tuned tf.data", "rate"),
    ("tokenize", "jaxdata, into a cache", "bare tokenizer", "rate"),
    ("windows", "jaxdata", "from whole episodes", "rate"),
    *(("sound", "jaxdata", peer.name, "rate") for peer in WORKS["sound"].cases[1:]),
    *(("video", "jaxdata", peer.name, "rate") for peer in WORKS["video"].cases[1:]),
    ("mlp", "jaxdata", "tutorial loop", "rate"),
    ("mlp", "jaxdata", "tutorial loop, noise compiled", "rate"),
    ("mlp", "jaxdata", "bare step", "rate"),
    ("mlp", "jaxdata, streamed", "bare step", "rate"),
    ("cnn", "jaxdata", "bare step", "rate"),
    *((f"loop-{m}", "jaxdata, make_train_step", "nnx.jit", "rate") for m in ("mlp", "narrow")),
    ("save", "jaxdata", "a blocking save", "seconds"),
    *(
        (f"device-{job}", loader, "bare step", "rate")
        for job in ("mlp", "cnn", "resnet18", "resnet50", "gpt2")
        for loader in ("jaxdata", "PyTorch")
    ),
]

# What `--only device` runs.
DEVICE = [work for work in WORKS if work.startswith("device-") and work != "device-cnn"]
