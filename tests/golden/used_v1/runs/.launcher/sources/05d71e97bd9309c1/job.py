def train(method="a"):
    with open("log.txt", "a") as log:
        log.write(method)
    with open("data.txt") as data:
        value = int(data.read())
    if method == "a":
        value += 1
    elif method == "b":
        value += 2
    return {"value": value}
