"""Tunes digits_job.py without the launcher.

python tune_peers.py optuna THREADS SETTINGS FIRST_EPOCH
python tune_peers.py --multirun hydra/sweeper=optuna ...
"""

import sys

import digits_job


def with_optuna(threads, settings, first_epoch):
    import optuna

    def objective(trial):
        def report(epoch, loss):
            trial.report(loss, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        return digits_job.train(
            lr=trial.suggest_float("lr", 1e-5, 1e-1, log=True),
            decay=trial.suggest_float("decay", 1e-6, 1, log=True),
            b1=trial.suggest_float("b1", 0.5, 0.99),
            noise=trial.suggest_float("noise", 0, 0.5),
            report=report,
        )["loss"]

    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=first_epoch)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(objective, settings, n_jobs=threads)
    with open("outcome.txt", "w") as file:
        print(sum(trial.last_step for trial in study.trials), study.best_value, file=file)


def with_hydra():
    import hydra

    @hydra.main(version_base=None)
    def main(config):
        return digits_job.train(**config, report=lambda epoch, loss: None)["loss"]

    main()


if __name__ == "__main__":
    with_optuna(*map(int, sys.argv[2:])) if sys.argv[1] == "optuna" else with_hydra()
