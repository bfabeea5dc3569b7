<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="tandem pair" tests="2" failures="1" errors="0" skipped="1" time="0.052">
    <testcase classname="tandem.pair" name="a" time="0.052">
      <skipped message="the other guest failed first"/>
      <system-out>puppet
</system-out>
      <system-err></system-err>
    </testcase>
    <testcase classname="tandem.pair" name="b" time="0.052">
      <failure type="triple_fault" message="the guest crashed with a triple fault"></failure>
      <system-out></system-out>
      <system-err></system-err>
    </testcase>
  </testsuite>
</testsuites>
