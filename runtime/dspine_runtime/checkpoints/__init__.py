"""Strict readers for targets and drafters. Nothing here runs a checkpoint's code or unpickles its files."""
