"""Batched runs, metrics, tuning, tables and plots."""
