"""Install the conda-forge programs that the tests start: python tools/install_programs.py LIST FOLDER"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(pins: Path, folder: Path) -> None:
    system = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], pins.read_text().split(), virtual_packages=system)
    await rattler.install(packages, folder.absolute(), show_progress=False)


if __name__ == "__main__":
    print("==> Setting up the programs", flush=True)
    asyncio.run(install(*map(Path, sys.argv[1:])))
    os._exit(0)  # with rattler loaded, the interpreter can end in a segmentation fault after all work is done
