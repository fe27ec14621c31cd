"""The job as a script: `python -m tests.train.killable FOLDER STEPS [EVENT TEXT]`.

With an audit event and a text, it is killed at the first such file operation on a path that
holds the text, which puts the kill at a known place inside a save.
"""

import os
import signal
import sys
import time

from tests.train import job


def main(folder, steps, fatal_event=None, text=None):
    reported = []

    def kill_at(event, arguments):
        if event == fatal_event and text in str(arguments[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    def report(step, metrics):
        print("step", step, flush=True)
        reported.append(step)
        # Slowing down leaves steps for the next run, however late the kill comes.
        time.sleep(0.02 if fatal_event or len(reported) < 6 else 2)

    if fatal_event:
        sys.addaudithook(kill_at)
    job.train(job.Net(), int(steps), checkpoint_dir=folder, checkpoint_every=10, callback=report)


if __name__ == "__main__":
    main(*sys.argv[1:])
