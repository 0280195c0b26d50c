"""The plug-in's native code, as kernel IR. It is imported only to be built, and then cached."""
