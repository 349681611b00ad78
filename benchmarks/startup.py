"""How long `--help` takes to answer, as a whole process: python benchmarks/startup.py"""

from statistics import median

from measuring import cost_of_python

from quantlab.cli import COMMANDS

REPEATS = 9

if __name__ == "__main__":
    for arguments in (["--version"], ["--help"], *([name, "--help"] for name in COMMANDS)):
        costs = [cost_of_python("-m", "quantlab", *arguments) for _ in range(REPEATS)]
        wall, cpu = median(c.wall_seconds for c in costs), median(c.cpu_seconds for c in costs)
        print(f"quantlab {' '.join(arguments):16} {wall:.2f} s, {cpu:.2f} CPU s")
