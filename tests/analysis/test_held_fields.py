"""Tables show what a config object held, and older runs in which it held another value give way."""

import pytest

import launcher

FIELDS = {"by_field": ["train.args"]}
JOB = """
    import dataclasses

    @dataclasses.dataclass
    class Args:
        batch: float = 8.0
        api_key: str = ""

        def __post_init__(self):
            self.batch = self.batch / 4
            self.api_key = "hunter2hunter2" + self.api_key

    def train(args: Args): return {"used": args.batch}
"""


@pytest.mark.parametrize("vmap", [False, True])
def test_a_table_shows_the_value_that_the_object_held(study, project, vmap):
    project.write("job.py", JOB)
    runs = launcher.sweep("job.py:train", grid="args.batch: [64, 128]", workers=1, vmap=vmap)
    assert study.listed("args.batch") == study.listed("used") == [16, 32]
    assert study.listed("used", "--where=args.batch: 64") == [16]
    assert "hunter2" not in (runs[0].dir / "run.json").read_text()


def test_settings_stay_apart_and_their_seeds_together(study):
    for seed in (0, 1):
        for warm, held in {20: None, 50: 20, 60: 30, 70: seed}.items():
            is_noted = held is not None and (warm, seed) != (60, 1)
            fields = {"held": {"train.args.warm": held}} if is_noted else {}
            study.add({"args": {"warm": warm}, "seed": seed}, {"loss": warm}, **FIELDS, **fields)
    rows = study.cli("ls", "--over=seed", "--format=json").json
    found = {row["loss_mean"]: (row["args.warm"], row["count"]) for row in rows}
    assert found == {20: (20, 2), 50: ("50→20", 2), 60: (30, 2), 70: ("70→…", 2)}


def test_an_older_seed_shows_the_computed_value_of_a_newer_one(study):
    hparams = {"args": {"steps": 100}}
    study.add(hparams, {"loss": 1}, defaults=None, used="# train.args.warm = None", **FIELDS)
    noted = {"train.args.warm": 10}
    study.add({**hparams, "seed": 1}, {"loss": 1}, defaults=noted, held=noted, **FIELDS)
    study.add({"args": {"steps": 100, "warm": 5}}, {"loss": 2}, **FIELDS)
    assert sorted(study.listed("args.warm")) == [5, 10, 10]


def superseded(study):
    return set(study.listed("loss", "--where=superseded: true"))


def test_an_older_run_that_computed_a_given_field_gives_way_to_its_replacement(study):
    for steps in (100, 200):
        study.add({"args": {"steps": steps}}, {"loss": steps}, defaults=None, **FIELDS)
    assert study.listed("superseded") == [False, False]
    kept = {"args": {"steps": 200, "warm": "%launcher.default"}}
    study.add(kept, {"loss": 1}, defaults={"train.args.warm": 10}, **FIELDS)
    assert superseded(study) == {200}


def test_so_does_one_whose_seed_field_stayed_fixed(study):
    def add(lr, field, seed, loss, **fields):
        hparams = {"args": {"lr": lr, "seed": field}, "seed": seed}
        study.add(hparams, {"loss": loss}, point={"seed": seed}, **FIELDS, **fields)

    for seed in (0, 1):
        add(1, 42, seed, 10 + seed, defaults=None)
        add(2, 42, seed, 20 + seed, defaults=None)  # Not run again.
        add(3, 42 + seed, seed, 30 + seed, defaults=None)  # The field was swept too.
        add(4, 42, seed, 40 + seed)  # This release keeps it fixed only on request.
    for lr in (1, 3, 4):
        add(lr, "%seed", 0, lr)
    assert superseded(study) == {10, 11}
