"""Programs for a launcher to start, in which each rank prints its place and a sum."""

import re

REPORT = """
    import os, numpy, pyc10d
    pyc10d.init_process_group(timeout=60)
    total = numpy.array([pyc10d.get_rank() + 1])
    pyc10d.all_reduce(total)
    os.write(1, f"<{pyc10d.get_rank()} of {pyc10d.get_world_size()}: {total[0]}>".encode())
"""

# It exits with its group open, and the thread that completed the future still alive.
TORCH_REPORT = """
import os, sys, torch, torch.distributed as dist
assert "pyc10d" not in sys.modules
dist.init_process_group("pyc10d", *sys.argv[1:])
work = dist.all_reduce(torch.tensor(dist.get_rank() + 1), async_op=True)
total = work.get_future().then(lambda done: done.value()[0].item()).wait()
os.write(1, f"<{dist.get_rank()} of {dist.get_world_size()}: {total}>".encode())
"""


def reports(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return sorted(re.findall(r"<(\d+ of .*?)>", done.stdout))
