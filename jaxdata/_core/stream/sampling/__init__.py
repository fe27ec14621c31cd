"""How a stream draws on its datasets: by turns, by row weights, and from where each left off."""
