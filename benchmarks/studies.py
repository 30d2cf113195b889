"""Each built-in study at its default size, and the MCMC grid with and without `--fuse`. Whole processes."""

import argparse

from harness import LAUNCHER, print_table, scratch, timed


def seconds(*args: str) -> float:
    with scratch() as folder:
        return timed([*LAUNCHER, *args], folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=8, help="of the grid; 0 leaves it out")
    side = parser.parse_args().side
    rows = [(f"`launcher {name}`", f"{seconds(name):.1f}") for name in ("mlp", "mcmc", "vae", "particles")]
    print_table(("one run", "seconds"), rows)
    if side:
        grid = f"trajectory_length: linspace(0.2, 5, {side}), damping: linspace(0, 3, {side})"
        fused, unfused = (seconds("sweep", "mcmc", "--grid", grid, *flags) for flags in (["--fuse"], []))
        rows = [("unfused", f"{unfused:.0f}", "1.0"), ("`--fuse`", f"{fused:.0f}", f"{unfused / fused:.1f}")]
        print_table((f"`mcmc`, {side} by {side}", "seconds", "speed"), rows)


if __name__ == "__main__":
    main()
