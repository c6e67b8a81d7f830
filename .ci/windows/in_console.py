"""Runs site-adapter in this console, under the code page given first, and saves what the screen shows as screen.txt."""

import ctypes
import msvcrt
import os
import subprocess
import sys
from ctypes import wintypes
from pathlib import Path

_SCREEN_CHARACTERS = 100_000

code_page, *arguments = sys.argv[1:]
kernel = ctypes.WinDLL("kernel32")
console = os.open("CONOUT$", os.O_RDWR)
assert kernel.SetConsoleOutputCP(int(code_page))
subprocess.run([sys.executable, "-m", "site_adapter", *arguments], stdout=console, stderr=console)

screen = ctypes.create_unicode_buffer(_SCREEN_CHARACTERS + 1)
handle = wintypes.HANDLE(msvcrt.get_osfhandle(console))
top_left = 0
assert kernel.ReadConsoleOutputCharacterW(handle, screen, _SCREEN_CHARACTERS, top_left, ctypes.byref(wintypes.DWORD()))
Path("screen.txt").write_text(screen.value, encoding="utf-8")
