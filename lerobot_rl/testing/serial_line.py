"""A check of a bus against its emulator, which the benchmark runs at length."""

from lerobot_rl.emulator.bus import VirtualBus
from lerobot_rl.robots.kinds import ARMS
from lerobot_rl.robots.servos.bus import Bus

IDS = ARMS["so101"].ids


def count_wrong_readings(line: VirtualBus, bus: Bus, cycles: int) -> int:
    """Every joint moves before every read, so a stale, shifted or swapped value cannot pass for the right one."""
    wrong = 0
    for cycle in range(cycles):
        with line.lock:
            line.mechanism.angles[:] = [(0.013 * cycle + 0.3 * joint) % 3 - 1.5 for joint in range(len(IDS))]
            line.advance()
            truth = [servo["position"] for servo in line.servos.values()]
        wrong += bus.sync_read(IDS, "position") != truth
    return wrong
