"""Rollouts from vLLM servers, and the ways in which weights reach them."""
