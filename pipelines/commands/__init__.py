"""The functions of `pawl.pipelines`, each in the module of its name."""
