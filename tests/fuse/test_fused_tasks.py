from launcher.driver.fusing import fused_tasks
from launcher.runs.spec import Trial


def test_trials_that_differ_only_in_numbers_share_a_task_and_its_part_of_the_workers():
    points = [
        {"act": "tanh", "lr": [1.0]},
        *({"act": "relu", "lr": [lr]} for lr in (1, 0.1, 0.01, 0.001)),
        *({"lr": [lr], "act": True} for lr in (0.1, 0.2)),
        {"act": True, "lr": [0.3]},
    ]
    tasks = fused_tasks([Trial(str(index), point) for index, point in enumerate(points)], 8, check=False)
    assert ["".join(trial.id for trial in task.trials) for task in tasks] == ["1234", "567", "0"]
    assert [(task.fuse, task.workers, task.check) for task in tasks[:2]] == [
        (True, 4, False),
        (True, 3, False),
    ]
    assert not tasks[2].fuse
