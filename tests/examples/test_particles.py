import shutil
import signal
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest

import launcher
from launcher.examples import box, particles, simulator
from launcher.examples.box import NodeType

# The group keeps these tests on one xdist worker, since each worker would otherwise train the shared runs.
pytestmark = [pytest.mark.xdist_group("particles"), pytest.mark.usefixtures("quick_compilation")]

SMALL = {"steps": 200, "checkpoint_every": 20, "lr": 0.02, "train_scenes": 16, "test_scenes": 4}


def blank_state():
    params, model_state = simulator.init_model(np.random.default_rng(0), 32)
    return {"params": params, "model_state": model_state, "opt_state": particles.optimiser(1, 1).init(params)}


@pytest.fixture(scope="module")
def scenes():
    """Those of a job of size SMALL: 4 for the test, 4 for validation, and the rest for training."""
    return jax.device_get(box.generate(np.random.default_rng(0), 24, 50))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return launcher.run("particles", SMALL, output_dir=tmp_path_factory.mktemp("runs"), strict=True)


def test_walls_and_padding_are_kinematic():
    assert [(kind.name, kind.value) for kind in NodeType] == [
        ("PADDING", -1), ("FLUID", 0), ("SOLID_WALL", 1), ("MOVING_WALL", 2), ("RIGID_BODY", 3)
    ]  # fmt: skip
    np.testing.assert_array_equal(box.get_kinematic_mask(np.arange(-1, 4)), [True, False, True, True, False])


def test_each_type_of_particle_moves_as_its_name_says(scenes):
    assert set(scenes.types.flat) == set(NodeType)
    for positions, types in zip(*scenes, strict=True):
        still = (positions == positions[0]).all(axis=(0, 2))
        np.testing.assert_array_equal(still, np.isin(types, [NodeType.PADDING, NodeType.SOLID_WALL]))

        body = positions[:, types == NodeType.RIGID_BODY]
        distances = np.linalg.norm(body[:, None] - body[:, :, None], axis=-1)
        np.testing.assert_allclose(distances - distances[0], 0, atol=1e-5)
        # It starts in free fall.
        np.testing.assert_allclose(np.diff(body[:3, :, 1], 2, axis=0), -(box.FRAME_TIME**2), rtol=0.01)

        x, y = positions[:, ~box.get_kinematic_mask(types)].T
        paddle = positions[:, types == NodeType.MOVING_WALL][:, 0, 0]
        assert np.all((paddle < x) & (x < 1) & (y > 0))


def test_kinematic_particles_stay_out_of_the_loss():
    types, true = np.arange(-1, 4), np.zeros((5, 2))
    predicted = np.array([[100, 0], [3, 4], [100, 0], [100, 0], [0, 1.0]])
    assert jax.jit(simulator.mean_squared_error)(predicted, true, types) == (25 + 1) / 2


def test_the_best_checkpoint_beats_a_constant_velocity_and_standing_still(run, scenes):
    positions, free = scenes.positions[:4], ~box.get_kinematic_mask(scenes.types[:4])

    def error(guess):
        return np.sqrt(((guess - positions[:, 2:]) ** 2).sum(axis=-1).mean(axis=1)[free].mean())

    first, second = positions[:, :1], positions[:, 1:2]
    constant_velocity = error(second + np.arange(1, 49)[:, None, None] * (second - first))
    assert run.metrics["constant_velocity_error"] == pytest.approx(constant_velocity, rel=1e-3)
    assert run.metrics["rollout_error"] < min(0.6 * constant_velocity, 0.8 * error(second))


def test_a_rollout_is_given_the_paths_of_walls_and_padding_and_no_others(run, scenes):
    state = launcher.Checkpoints(run.dir / "checkpoints").restore("best", like=blank_state()).state
    test = box.Scenes(*(array[:4] for array in scenes))
    kinematic = box.get_kinematic_mask(test.types)
    changed = test.positions.copy()
    changed.swapaxes(1, 2)[test.types == NodeType.PADDING] = 0.4
    changed.swapaxes(1, 2)[~kinematic, 2:] = 0

    paths, again = (
        np.asarray(particles.evaluate(state, test._replace(positions=positions))[1]).swapaxes(1, 2)
        for positions in (test.positions, changed)
    )
    np.testing.assert_array_equal(again[kinematic], changed.swapaxes(1, 2)[kinematic])
    np.testing.assert_array_equal(again[~kinematic], paths[~kinematic])


def test_the_page_draws_its_pictures(project, follow, run):
    shutil.copytree(run.dir.parent, "runs/particles")
    follow("particles.md", 0)
    follow("particles.md", 1)
    assert {path.name for path in project.path.glob("*.png")} == {"particles.png", "particles_rollout.png"}


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The output folder of a run that was killed while it saved step 60."""
    script = f"""
        import os, signal, sys
        import launcher

        def die_as_a_checkpoint_lands(event, arguments):
            if event == "os.rename" and "_step60_" in str(arguments[1]):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die_as_a_checkpoint_lands)
        launcher.run("particles", {SMALL})
    """
    folder = tmp_path_factory.mktemp("killed")
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=folder, timeout=300)
    assert done.returncode == -signal.SIGKILL
    return folder / "runs"


def test_a_killed_run_resumes_and_ends_as_an_undisturbed_one(project, killed, run):
    shutil.copytree(killed, "runs")
    resumed = launcher.run("particles", SMALL)
    assert "Resuming from step 40." in (resumed.dir / "log.txt").read_text()
    np.testing.assert_equal(resumed.results, run.results)
    np.testing.assert_equal(resumed.history, run.history)
    np.testing.assert_array_equal(resumed.history["loss"]["step"], np.arange(20, 201, 20))


def test_the_result_comes_from_the_best_checkpoint_and_not_the_last(project, killed, run, scenes):
    curve = run.history["validation_error"]
    assert run.metrics["best_step"] == curve["step"][np.argmin(curve["value"])]

    shutil.copytree(killed, "runs")
    checkpoints = launcher.Checkpoints(f"runs/{run.id}/checkpoints")
    early = checkpoints.restore(40, like=blank_state()).state
    checkpoints.save(40, early, metric=0.0)
    metrics = launcher.run("particles", SMALL).metrics
    assert metrics["best_step"] == 40
    assert metrics["rollout_error"] == particles.evaluate(early, box.Scenes(*(a[:4] for a in scenes)))[0]


def test_a_run_that_diverges_still_reports(project):
    run = launcher.run("particles", {**SMALL, "lr": 1e30, "checkpoint_every": 200})
    assert np.isnan(run.metrics["rollout_error"])
    assert run.metrics["constant_velocity_error"] > 0


def test_a_trajectory_too_short_to_learn_from_is_refused():
    with pytest.raises(ValueError, match="3 or more frames=2"):
        particles.train(frames=2)
