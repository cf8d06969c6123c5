"""From a graph and options to plans. Nothing here touches a device or a runtime."""
