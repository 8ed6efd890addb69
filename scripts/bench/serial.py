"""The CPU seconds of a build's parts, as JSON: those that one core must do, and the workers'.

python serial.py build PHOTOS -o SET --quiet ...
"""

import atexit
import json
import os
import time

from calibprep.cli import main

marks = {}
result = os.fdopen(os.dup(1), "w")
join = os.waitpid


def noting_the_end(*arguments):
    marks["workers done"] = time.process_time()
    return join(*arguments)


def report():
    start, done, times = marks["first fork"], marks["workers done"], os.times()
    parts = {"start": start, "parent": done - start, "finish": time.process_time() - done}
    with result:
        json.dump({**parts, "workers": times.children_user + times.children_system}, result)


os.register_at_fork(before=lambda: marks.setdefault("first fork", time.process_time()))
os.waitpid = noting_the_end
atexit.register(report)
main()
