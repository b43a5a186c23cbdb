"""A script that decodes randomly mutated files, and prints a digest of each one's pixels.

Standard input is a pickled dict of file contents by name.
"""

import hashlib
import pickle
import random
import sys

from eyepoint import EyepointError
from eyepoint.decoding import ImageFile

MAX_MUTATION_COUNT = 5
HEADER_BYTES = 300
# A mutated header may declare a size that would take long to decode.
MAX_MEMORY_COST_PIXELS = 4_000_000


def mutate_bytes(data, mutation_count, rng):
    """Overwrite random bytes of `data`, about half of them in its header."""
    mutated = bytearray(data)
    for _ in range(mutation_count):
        mutated[rng.randrange(rng.choice((HEADER_BYTES, len(data))))] = rng.randrange(256)
    return bytes(mutated)


def main():
    files = pickle.load(sys.stdin.buffer)
    rng = random.Random(0)
    for name, data in files.items():
        for mutation_count in range(MAX_MUTATION_COUNT + 1):
            try:
                file = ImageFile(mutate_bytes(data, mutation_count, rng))
                if file.memory_cost_pixels < MAX_MEMORY_COST_PIXELS:
                    digest = hashlib.sha256(file.decode_gray().stored_pixels.tobytes()).hexdigest()
                    print(name, mutation_count, digest)
            except EyepointError:
                pass


if __name__ == "__main__":
    main()
