def train():
    return {"loss": 1}


def evaluate():
    return {"test": 2}
