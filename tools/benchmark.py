#!/usr/bin/env python3
"""Measure npubridge beside other converters. docs/benchmarks.md explains how."""

import sys

from benchmarks.command import main

if __name__ == "__main__":
    sys.exit(main())
