import socket
import sys

from benchbed.worker.process import end_with_driver

if __name__ == "__main__":
    channel, lifeline = map(int, sys.argv[1:3])
    end_with_driver(lifeline)

    from benchbed.worker.server import serve_forks

    # Last, so that a stray jax.py in the working directory cannot shadow a library.
    sys.path.append(sys.argv[3])
    serve_forks(socket.socket(fileno=channel))
