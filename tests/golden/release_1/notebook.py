import launcher

OFFSET = 1


def cell(x=0, power=2):
    return {"value": x**power + OFFSET}


runs = launcher.sweep(cell, [{"x": 3}], output_dir="notebook", workers=1)
