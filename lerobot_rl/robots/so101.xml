<!--
  The SO-101 arm alone, in metres and radians, with its base at the origin and facing +x.

  Joint axes, ranges, link masses, servo constants and the tool point are the real arm's, as measured by MuJoCo
  Menagerie's robotstudio_so101. The shapes are primitives that only resemble the printed parts, because meshes are
  what makes software rendering slow. Up to the wrist, every body is aligned with the base when the joints are at zero.
-->
<mujoco model="so101">
  <compiler angle="radian"/>
  <!-- Elliptic cones with a high impratio keep a pinched object from creeping out of the jaws. -->
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>

  <default>
    <default class="so101">
      <joint damping="0.6" armature="0.028"/>
      <!-- Stiff enough to arrive within a tenth of a second, which leaves a controller no hidden velocity. -->
      <position kp="100" kv="2.6" forcerange="-2.94 2.94" inheritrange="1"/>
      <!-- Parts touch the scene but not one another. -->
      <geom type="box" material="printed" contype="1" conaffinity="0"/>
      <default class="servo">
        <geom material="servo"/>
      </default>
      <default class="trim">
        <geom contype="0"/>
        <default class="knuckle">
          <geom type="cylinder" zaxis="0 1 0"/>
        </default>
        <default class="horn">
          <geom type="cylinder" zaxis="0 1 0" material="metal"/>
        </default>
      </default>
      <default class="finger">
        <geom priority="1" condim="4" friction="1 0.005" solref="0.01 1" solimp="0.98 0.995 0.001"/>
      </default>
    </default>
  </default>

  <asset>
    <material name="printed" rgba="1 0.74 0.13 1" specular="0.15" shininess="0.3"/>
    <material name="servo" rgba="0.13 0.13 0.15 1" specular="0.4" shininess="0.5"/>
    <material name="metal" rgba="0.75 0.76 0.8 1" specular="0.6" shininess="0.7"/>
  </asset>

  <!-- gravcomp stands for the friction of the servos' gears, which holds a powered arm where it was sent. -->
  <worldbody>
    <body name="base" childclass="so101">
      <geom pos="0.015 0 0.005" size="0.042 0.052 0.005"/>
      <geom pos="0.002 0 0.04" size="0.022 0.024 0.031"/>
      <geom class="servo" pos="0.028 0 0.043" size="0.0226 0.0124 0.0175"/>
      <geom class="trim" material="servo" pos="-0.023 0 0.04" size="0.003 0.02 0.02"/>

      <body name="shoulder" pos="0.0388 0 0.0624" gravcomp="1">
        <inertial pos="0.025 0 0.025" mass="0.1" diaginertia="8e-5 8e-5 3e-5"/>
        <joint name="shoulder_pan" axis="0 0 -1" range="-1.92 1.92"/>
        <geom class="trim" type="cylinder" pos="0 0 0.004" size="0.017 0.005"/>
        <geom class="trim" pos="0.018 0 0.004" size="0.018 0.017 0.0049"/>
        <geom class="trim" pos="0.012 0 -0.044" size="0.024 0.017 0.004"/>
        <geom pos="0.032 0 -0.008" size="0.016 0.022 0.04"/>
        <geom class="servo" pos="0.0304 0 0.043" size="0.0124 0.0183 0.0226"/>

        <body name="upper_arm" pos="0.0304 -0.0183 0.0542" gravcomp="1">
          <inertial pos="0.01 0.0183 0.085" mass="0.103" diaginertia="1.5e-4 1.5e-4 4e-5"/>
          <joint name="shoulder_lift" axis="0 1 0" range="-1.745 1.745"/>
          <geom class="knuckle" pos="0 -0.005 0" size="0.014 0.0036"/>
          <geom class="knuckle" pos="0 0.0416 0" size="0.014 0.0036"/>
          <geom class="horn" pos="0 0.0183 0" size="0.007 0.028"/>
          <geom pos="0 -0.005 0.04" size="0.012 0.0035 0.04"/>
          <geom pos="0 0.0416 0.04" size="0.012 0.0035 0.04"/>
          <geom class="trim" pos="0 0.0183 0.046" size="0.0115 0.02 0.004"/>
          <geom pos="0 0.0183 0.1" size="0.0125 0.0245 0.028"/>
          <geom class="servo" pos="0.017 0.0183 0.1126" size="0.0226 0.0183 0.0124"/>

          <body name="forearm" pos="0.028 0 0.1126" gravcomp="1">
            <inertial pos="0.095 0.0183 0.003" mass="0.104" diaginertia="3e-5 1.6e-4 1.6e-4"/>
            <joint name="elbow_flex" axis="0 1 0" range="-1.69 1.69"/>
            <geom class="knuckle" pos="0 -0.005 0" size="0.014 0.0036"/>
            <geom class="knuckle" pos="0 0.0416 0" size="0.014 0.0036"/>
            <geom class="horn" pos="0 0.0183 0" size="0.007 0.028"/>
            <geom pos="0.042 -0.005 0" size="0.042 0.0035 0.012"/>
            <geom pos="0.042 0.0416 0" size="0.042 0.0035 0.012"/>
            <geom class="trim" pos="0.045 0.0183 0" size="0.004 0.02 0.0115"/>
            <geom pos="0.094 0.0183 0.004" size="0.019 0.0235 0.0165"/>
            <geom class="servo" pos="0.1235 0.0183 0.0052" size="0.0226 0.0183 0.0124"/>

            <body name="wrist" pos="0.1349 0 0.0052" gravcomp="1">
              <inertial pos="0.037 0.0181 0" mass="0.079" diaginertia="3e-5 3e-5 4e-5"/>
              <joint name="wrist_flex" axis="0 1 0" range="-1.658 1.658"/>
              <geom class="knuckle" pos="0 -0.005 0" size="0.014 0.0036"/>
              <geom class="knuckle" pos="0 0.0416 0" size="0.014 0.0036"/>
              <geom class="horn" pos="0 0.0183 0" size="0.007 0.028"/>
              <geom pos="0.022 -0.005 0" size="0.022 0.0035 0.012"/>
              <geom pos="0.022 0.0416 0" size="0.022 0.0035 0.012"/>
              <geom class="trim" pos="0.025 0.0183 0" size="0.005 0.024 0.016"/>
              <geom class="servo" pos="0.043 0.0183 0" size="0.0165 0.0195 0.0124"/>

              <!-- At zero the real hand is rolled by 0.049. Its x runs along the fingers, its z to the moving jaw. -->
              <body name="hand" pos="0.0611 0.0181 0" euler="0.049 0 0" gravcomp="1">
                <inertial pos="0.025 0 0" mass="0.087" diaginertia="3e-5 4e-5 4e-5"/>
                <joint name="wrist_roll" axis="-1 0 0" range="-2.744 2.744"/>
                <geom class="horn" zaxis="1 0 0" size="0.01 0.003"/>
                <geom class="trim" pos="0.0065 0 -0.002" size="0.004 0.022 0.024"/>
                <geom class="servo" pos="0.0234 0 0.009" size="0.0124 0.0183 0.0226"/>
                <geom pos="0.023 0 -0.017" size="0.016 0.0215 0.0095"/>
                <geom class="finger" pos="0.052 0 -0.0175" euler="0 -0.15 0" size="0.02 0.013 0.0065"/>
                <geom class="finger" name="fixed_finger" pos="0.083 0 -0.012" size="0.018 0.008 0.004"/>
                <!-- Level with the fingertips, 2 cm off the face of the fixed one. -->
                <site name="tool" pos="0.0982 -0.0002 0.0119" size="0.002" group="3"/>

                <geom class="trim" pos="0.012 0.034 0.007" euler="0 0 -0.5" size="0.002 0.017 0.01"/>
                <geom class="trim" material="servo" pos="0.025 0.052 0.007" euler="0 0 -0.5" size="0.003 0.014 0.014"/>
                <camera name="wrist" pos="0.031 0.049 0.012" xyaxes="0 0 1 0.48 0.88 0" fovy="75"/>

                <body name="jaw" pos="0.0234 0.0188 0.0202" gravcomp="1">
                  <inertial pos="0.03 -0.0188 0" mass="0.012" diaginertia="2e-6 6e-6 6e-6"/>
                  <joint name="gripper" axis="0 -1 0" range="-0.175 1.745"/>
                  <geom class="knuckle" pos="0 0.003 0" size="0.01 0.003"/>
                  <geom class="knuckle" pos="0 -0.0406 0" size="0.01 0.003"/>
                  <geom class="horn" pos="0 -0.0188 0" size="0.005 0.0255"/>
                  <!-- The fingertips meet at -0.175; at 0.21 the fingers are parallel and 3 cm apart. -->
                  <frame pos="0 -0.0188 0" euler="0 0.21 0">
                    <geom class="trim" pos="0.011 0.0218 0.005" euler="0 -0.35 0" size="0.012 0.0029 0.007"/>
                    <geom class="trim" pos="0.011 -0.0218 0.005" euler="0 -0.35 0" size="0.012 0.0029 0.007"/>
                    <geom class="trim" pos="0.022 0 0.01" size="0.004 0.0245 0.007"/>
                    <geom class="finger" pos="0.037 0 0.0098" euler="0 0.15 0" size="0.014 0.012 0.0055"/>
                    <geom class="finger" name="moving_finger" pos="0.061 0 0.0058" size="0.017 0.008 0.004"/>
                  </frame>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position class="so101" name="shoulder_pan" joint="shoulder_pan"/>
    <position class="so101" name="shoulder_lift" joint="shoulder_lift"/>
    <position class="so101" name="elbow_flex" joint="elbow_flex"/>
    <position class="so101" name="wrist_flex" joint="wrist_flex"/>
    <position class="so101" name="wrist_roll" joint="wrist_roll"/>
    <!-- The gripper stalls whenever it holds something, so it gets half the torque. -->
    <position class="so101" name="gripper" joint="gripper" kp="20" kv="0.6" forcerange="-1.47 1.47"/>
  </actuator>
</mujoco>
