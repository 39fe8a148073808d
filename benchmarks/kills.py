"""Kill a writing process 200 times at random instants, and check the whole buffer after each.

PYTHONPATH=. python benchmarks/kills.py
"""

import tempfile

import lerobot_rl as lr
from tests.crashing import kill_repeatedly

KILLS = 200

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        while_overwriting = kill_repeatedly(folder, KILLS)  # raises at the first lost or torn step
        steps = lr.ExperienceReplay(folder).write_count
    print(f"{KILLS} kills, {while_overwriting} of them while the ring was being overwritten; {steps:,} steps written.")
    print("No committed step was lost, and none was torn.")
