"""Figure 2 of Kallus and Uehara (2019), Cliff Walking beside Mountain Car: `python -m runs.figure2`."""

import runs
from runs import cliffwalking, mountaincar

if __name__ == "__main__":
    runs.main(cliffwalking.DOMAIN, mountaincar.DOMAIN, name="figure2")
