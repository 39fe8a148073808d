"""An arm for those who have none: servos in software, with a simulated scene behind them."""
