"""Moved. This file goes once nothing imports it."""
