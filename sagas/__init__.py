"""Working sagas, as a project of your own would have them."""
