"""Policy files: retries, timeouts and breakers that override those in the code."""
