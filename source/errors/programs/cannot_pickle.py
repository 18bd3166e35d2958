import functools
from collections.abc import Callable

import torch.multiprocessing as mp


def work(rank: int, transform: Callable[[int], int]) -> None:
    print("rank", rank, "got", transform(2))


def scale(factor: int, x: int) -> int:
    return factor * x


def main(factor: int) -> None:
    if BROKEN:
        mp.spawn(work, args=(lambda x: scale(factor, x),))
    else:
        mp.spawn(work, args=(functools.partial(scale, factor),))


if __name__ == "__main__":
    main(3)
