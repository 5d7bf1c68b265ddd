"""What the integrations share. Start with run.py.

    run.py          one run of a framework's loop, and its place in the epochs
    step.py         one optimizer step of that run
    batches.py      a framework's loader, read by the numbers of its batches, with randomness.py
    feed.py         which of those batches each of the job's microbatches is
    evaluation.py   a held-out pass that the replicas share
    counting.py     `weigh`
    writer.py       which replica is the main process
    accelerated.py  what only Accelerate and the Trainer need
    patching.py     standing in for one method

These words recur. A *lane* is one of the replicas that the job's spec asks for, whoever now computes its
batches. A *row* has one batch for each lane, and is what the framework counts as one batch.
"""
