"""Reuse of compiled programs: on disk between runs, and within a bound in memory."""
