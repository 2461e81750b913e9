def print_table(rows):
    """The first column is set to the left, and the others to the right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *rest in cells:
        print(name.ljust(first), *map(str.rjust, rest, widths), sep="   ")
