"""Training and evaluation.

`fit.py` checks its arguments (`arguments.py`) and hands a frozen `Job` to a `Run`.

    step/          one step as plain Python over flat arrays, and how it is compiled
    loop/          `Run` (resuming, and each pause), `Loop` (the steps between two pauses), feeds
    evaluation/    one exact pass: `evaluate`, `predict` and validation
    checkpoints/   the folder and its writer, resuming, `save` and `restore`
"""
