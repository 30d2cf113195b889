import random
from dataclasses import dataclass


@dataclass
class Args:
    seed: int = 42


def train(args: Args = Args()):  # noqa: B008
    return {"loss": random.Random(args.seed).random()}
