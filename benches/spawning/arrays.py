import multiprocessing
import sys

import numpy as np

if __name__ == "__main__":
    image = np.random.default_rng(0).random((1024, 1024))
    with multiprocessing.get_context("spawn").Pool(int(sys.argv[1])) as pool:
        print(sum(result[0, 0] for result in pool.imap(np.sqrt, (image + n for n in range(200)))))
