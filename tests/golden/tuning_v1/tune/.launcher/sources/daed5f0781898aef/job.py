def f(task="a", x=0, name: str = "", seed=0):
    return {"loss": abs(x - {"a": 1, "b": 4}[task])}
