"""Reads the tables of a report."""


def cells(text, first):
    lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return next(line[1:] for line in lines if line[:1] == [first])
