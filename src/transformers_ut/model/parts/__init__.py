"""The things that vary, each behind one interface. A user adds one by registering a class."""
