"""A callable and its arguments, turned into segments and the guards under which they hold."""
