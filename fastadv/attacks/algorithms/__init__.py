"""One algorithm per file. In a subpackage, since a module `attacks.pgd` would shadow the public function."""
