import sys

import dask.array as da

if __name__ == "__main__":
    numbers = da.random.default_rng(0).random((2000, 2000), chunks=250)
    options = {"scheduler": "processes", "num_workers": int(sys.argv[1])}
    print([(numbers**power).mean().compute(**options) for power in range(1, 5)])
