<?xml version='1.0' encoding='utf-8'?>
<testsuites name="opbase claims">
  <testsuite name="block on ascend910b3" tests="3" failures="0" errors="0" skipped="0" time="0.337">
    <testcase classname="block on ascend910b3" name="runs correctly" file="block.yaml" line="9" />
    <testcase classname="block on ascend910b3" name="time of default" file="block.yaml" line="20" />
    <testcase classname="block on ascend910b3" name="output_difference of default against single" file="block.yaml" line="21" />
  </testsuite>
</testsuites>
