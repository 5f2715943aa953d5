"""Reading survey data, coding its answers, and holding the coded rows."""
