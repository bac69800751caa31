"""ALBERT with halting, beside stock ALBERT at its full depth and at a lower one."""
