import socket
import sys

from benchbed.probes import environment
from benchbed.worker.lifeline import end_with_driver

if __name__ == "__main__":
    folder, descriptors = sys.argv[1], list(map(int, sys.argv[2:]))
    end_with_driver(descriptors[1])

    environment.set_carried_ahead()
    from benchbed.worker.server import become_worker, serve_forks

    if len(descriptors) == 2:
        serve_forks(socket.socket(fileno=descriptors[0]), folder)
    else:  # a worker that was spawned, and not forked
        become_worker(folder, *descriptors)
