"""What the commands do: open the application, call it, and show the answer."""
